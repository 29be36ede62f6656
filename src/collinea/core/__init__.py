"""Numerical core: sufficient statistics of rows, batches of moment matrices, their spectra and numerical rank."""
