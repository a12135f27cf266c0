"""Hidden Decoding itself: what each layer computes, and how n grows. Plain Python."""
