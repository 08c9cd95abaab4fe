from p2pimg.cli.main import main

main()
