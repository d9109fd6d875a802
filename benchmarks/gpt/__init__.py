"""A GPT trained on the installed Python sources: `python -m benchmarks.gpt --size cpu`.

It needs no download, and imports only JAX, Optax, NumPy, Matplotlib and `metagrad_optax`.
"""
