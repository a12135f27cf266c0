"""Reading, tokenising, packing and blending."""
