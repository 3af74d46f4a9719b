"""What joins the methods: log to policy, gated rewards and adaptive exploration."""
