from pyg_kgrec.cli import main

if __name__ == "__main__":
    main()
