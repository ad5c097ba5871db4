# The gradient at the layer's output, and the part of its input's gradient that flows through it.
full_backward: [gradient, input_gradient]
