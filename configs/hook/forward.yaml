# What the layer returned, at the moment it returned.
forward: [activation]
