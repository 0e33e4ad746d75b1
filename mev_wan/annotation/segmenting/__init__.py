"""Finding events, agreeing on their boundaries, and measuring how well that went."""
