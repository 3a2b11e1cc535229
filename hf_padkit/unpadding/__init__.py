"""`unpad`: padded batches that someone else has made, run without their padding."""
