"""One module for each thing that the controller does."""
