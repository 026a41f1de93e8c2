from steadytrain.tools.cli import main

main()
