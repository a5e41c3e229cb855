"""Total variation between path distributions in a finite MDP."""
