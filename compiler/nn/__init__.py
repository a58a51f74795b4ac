"""The models that are traced into Relax: the decoder, its kinds of layer, the vision encoder and Medusa heads."""
