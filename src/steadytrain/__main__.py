from steadytrain.cli.main import main

main()
