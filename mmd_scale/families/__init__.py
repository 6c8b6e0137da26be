"""The families that users can name, each as a law and as the response of a regression."""
