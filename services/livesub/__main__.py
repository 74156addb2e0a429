from livesub.cli.main import main

main()
