"""Special functions and tools that read traced programs."""
