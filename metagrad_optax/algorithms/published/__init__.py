"""The three published variants of MetaGrad: full, sketched and coordinate."""
