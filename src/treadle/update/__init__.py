"""One phase's update of the weights, composed of pieces."""
