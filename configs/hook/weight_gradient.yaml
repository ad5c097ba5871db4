# Each sample's own d target / d parameter, for every parameter of the layer.
weight_gradient: [weight_gradient]
