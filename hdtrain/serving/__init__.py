"""`hdtrain serve`: OpenAI's routes over the modeling file, or over vLLM."""
