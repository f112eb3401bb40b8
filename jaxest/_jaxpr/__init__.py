"""Tools that read traced programs, and run them with some operations replaced."""
