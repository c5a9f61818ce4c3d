"""What every part of Breakeven agrees on. It imports neither torch nor Kubernetes."""
