# What the layer was given, keyword arguments included.
forward_pre: [input]
