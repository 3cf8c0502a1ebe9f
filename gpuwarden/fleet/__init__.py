"""A cluster's objects, the checks over them, and the plans that cure them. None needs anything installed."""
