"""What a competent user would write without xrayfuse."""
