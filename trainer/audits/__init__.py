"""Checks that a promise has held. They stand beside the step, and no step imports them."""
