"""SeqFuse's layers for Paddle."""
