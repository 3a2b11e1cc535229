"""Chats: their messages, their text under a template, and the turns that get labels."""
