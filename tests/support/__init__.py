"""What the tests, their worker processes and the zoo share."""

import gc

# At the default threshold, a tenth of the time goes to searching the objects of the imported libraries for cycles.
gc.set_threshold(50_000)
