"""What a GPU would do for each family of models at its real sizes, counted on the simulated device."""
