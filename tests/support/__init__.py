"""Small models, independent references and process checks that the tests share."""
