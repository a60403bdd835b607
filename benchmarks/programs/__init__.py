"""Run the programs of tests/programs/ by the thousand, or one at a time."""
