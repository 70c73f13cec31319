"""What is trained, and the one step that updates it."""
