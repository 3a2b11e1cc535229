"""The `padkit` command: arguments, file reading and rendering."""
