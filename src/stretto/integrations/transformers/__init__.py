"""Runs transformers' `generate()` on a decoder. It is imported only for a model that has that method.

`calls` reads a call of `forward`, and `building` makes the decoder and compares it with the model. In a `generation`,
`caches` lends each cache to the decoder, and `loop` takes the place of transformers' own loop where it can.
"""
