/* A driven, damped oscillator: `oscillator DECK DRIVE` writes trajectory.txt and amplitude.txt. See sweep.py. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    FILE *deck = count == 3 ? fopen(words[1], "r") : NULL;
    double damping, x = 0, speed = 0, amplitude = 0;
    if (!deck || fscanf(deck, " damping %lf", &damping) != 1) {
        fputs("usage: oscillator DECK DRIVE, where DECK holds a line such as `damping 0.1`\n", stderr);
        return 2;
    }
    const double drive = atof(words[2]), step = 1e-4;
    const long steps = 3000000;
    FILE *trajectory = fopen("trajectory.txt", "w"), *result = fopen("amplitude.txt", "w");
    if (!trajectory || !result) return perror("oscillator"), 1;
    for (long n = 0; n < steps; n++) {
        speed += step * (cos(drive * n * step) - damping * speed - x);
        x += step * speed;
        if (n % 1000 == 0) fprintf(trajectory, "%g %g\n", n * step, x);
        if (n > steps * 0.9) amplitude = fmax(amplitude, fabs(x));
    }
    fprintf(result, "%g\n", amplitude);
    printf("%ld steps\n", steps);
    return fclose(trajectory) || fclose(result);
}
