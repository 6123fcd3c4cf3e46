"""From links between clocks to the linear pieces that place each, with their errors."""
