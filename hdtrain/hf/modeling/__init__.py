"""The parts of the exported modeling file. They import only torch, Transformers, and what is bundled with them."""
