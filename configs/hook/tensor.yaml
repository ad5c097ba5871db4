# What the layer returned, and d target / d that.
tensor: [activation, gradient]
