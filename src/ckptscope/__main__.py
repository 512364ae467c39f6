from ckptscope.cli.main import main

main()
