"""The setup stage: case files become tasks, and environments open and close around each."""
