"""What a run will cost, and how to lay it out over ranks: plain Python, with no model built."""
