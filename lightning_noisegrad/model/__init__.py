"""Running the user's model on a private replica, without modifying the original."""
