"""What runs where: the local and Ray runners, and job files."""
