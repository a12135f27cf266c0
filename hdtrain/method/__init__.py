"""The method in plain Python: what each layer computes, how models grow, what it costs."""
