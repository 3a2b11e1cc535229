"""What one model allows, the attention back end, and what differs between versions of Transformers."""
