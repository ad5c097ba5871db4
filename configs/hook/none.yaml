# No tensor of the layers: predictions and attribution maps alone.
{}
