"""The only user of Fleet and of Paddle's private names."""
