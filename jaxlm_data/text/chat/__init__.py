"""Conversations: reading their turns, rendering them, and finding what is scored."""
