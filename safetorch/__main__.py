from safetorch._runner import main

if __name__ == "__main__":
    main()
