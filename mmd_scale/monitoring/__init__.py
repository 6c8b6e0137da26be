"""The watching of a folder: refits, tests of drift, and the history that they leave."""
