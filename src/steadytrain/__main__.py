"""`python -m steadytrain`, which is the `steadytrain` command. A run's kept code is entered here too."""

from steadytrain.cli.main import main

main()
