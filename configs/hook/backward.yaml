# Another spelling of full_backward.
full_backward: [gradient, input_gradient]
