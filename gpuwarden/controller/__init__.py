"""The one part that acts on nodes: watches feed a memory, pure plans read it, and one loop writes them."""
